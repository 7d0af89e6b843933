"""From an analysed model and a spec to a Plan: layouts, the program that the devices run, and its costs."""
