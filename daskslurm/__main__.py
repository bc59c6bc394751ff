from daskslurm.cli.main import main

main()
