"""`normkit bench` times normkit beside its peers and a plain copy.

`run` picks the mode. For single operators, `workloads` lists the shapes, `inputs` makes tensors,
`contenders` makes the calls, `timing` times them and `report` prints. `models`, `convolutions`,
`sharded` and `first_call` are other modes. Every mode saves its rows through `results`.
"""
