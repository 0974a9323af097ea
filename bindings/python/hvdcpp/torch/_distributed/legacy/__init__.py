"""The backend for a torch in which Python can subclass only ProcessGroup, and not Backend.

`process_group` serves the calls that come as methods, `operators` those that come through the dispatcher, and
`patches` mends the functions of torch.distributed that know nothing of such a group.
"""
