from aenv_cli.runtime.storage.server import main

main()
