from tapwise.cli import main

main()
