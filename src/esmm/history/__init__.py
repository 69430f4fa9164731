"""Point-in-time history: what the labelled rows before a row's own time say about its ids.

| File | Its job |
| --- | --- |
| `events.py` | turns labelled rows into events, each with the time at which it becomes visible |
| `counts.py` | one key's exponentially decayed counts, in a hash table |
| `features.py`, `kernels.py` | makes the network's inputs from the counts |
| `stream.py` | all keys' counts, with the recent events that can still be taken back |
| `level.py`, `level_filter.py`, `live_level.py` | the overall level of each rate over time |
| `centring.py` | keeps the features from moving the mean rates |
| `live.py` | everything that has come since training |
| `history.py` | a model's history, as it was trained and as later events have changed it |
| `replay.py` | runs a log of any size through a stream, in time order |
| `observing.py` | the update rule, by which later labelled rows enter the history |
| `rows.py` | recognises rows that are sent again |

Every statistic is a sum, a minimum or a maximum over events, so the order in which events arrive
doesn't matter.
"""
