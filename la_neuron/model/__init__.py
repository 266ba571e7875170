"""LocateAnything in PyTorch, written once for every back end. It knows no device."""
