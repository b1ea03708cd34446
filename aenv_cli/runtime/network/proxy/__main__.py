from aenv_cli.runtime.network.proxy.server import main

main()
