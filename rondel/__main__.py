from rondel._cli import main

main()
