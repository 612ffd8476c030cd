from atom_hf.cli import main

main()
