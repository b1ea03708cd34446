from aenv_cli.commands import main

main()
