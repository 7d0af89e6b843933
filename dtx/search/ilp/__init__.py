"""Chooses shardings by an integer linear program, in the manner of Alpa's intra-op pass.

`candidates` lists the ways to split each op and tensor, and `pricing` estimates their times.
`building` turns a model into a `Problem` of decisions and cost tables, which `solver` solves.
"""
