from rondel_cli.main import main

main()
