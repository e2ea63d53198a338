"""A member's place in the tree: the seats that it holds, and its link to the manager above.

A member's seats are always a run of domains that ends at its own location: the manager of a row
also manages one of the row's racks. So one number, `top`, the depth of the highest seat, says which
seats a member holds, and the member has exactly one link upward, to the domain at depth `top − 1`.
A member without a seat has a `top` one deeper than its location. Depths fall along every link, so
no race can make a cycle.
"""
