"""Everything with a side effect: model turns, functions, commands, and the record of them all."""
