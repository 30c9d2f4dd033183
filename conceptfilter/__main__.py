from conceptfilter.cli import main

main()
