"""A node's record of past CPU usage: a week by the minute, and 13 months by the hour.

`recorder` sums each period's measurement by the classes that `billing` names, `minutes` and `hours`
store the sums in SQLite, `coarsening` makes room by summing old hours, `replication` copies the
hours to a peer, `review` repairs the copies across the cluster, and `service` schedules all of this
and answers the requests in `queries`.
"""
