from la_neuron.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
