"""Every request that can cost money, whoever makes it. Start reading at `executor.py`."""
