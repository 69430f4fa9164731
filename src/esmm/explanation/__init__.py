"""Why a row has its scores, and which columns matter overall.

`contributions` splits each score among the user's columns, `sources` says in words what each of the
model's inputs is made of, and `tables` presents the result. `importance` is permutation importance,
and `effects` is a column's mean contribution by value.
"""
