"""Functions that load TensorFlow, and so run only in a child process.

Planning calls them by name through `dtx.subprocesses`, and never imports these modules.
"""
