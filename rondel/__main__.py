import runpy

# By name, since the command is a layer above this package.
runpy.run_module("rondel_cli", run_name="__main__")
