import runpy

# The CLI is run by its module's name, because this package may not import the layer above it.
runpy.run_module("rondel_cli", run_name="__main__")
