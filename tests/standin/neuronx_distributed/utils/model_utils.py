from contextlib import contextmanager


@contextmanager
def init_on_device(device, include_buffers=False, force_custom_init_on_device=False):
    with device:
        yield
