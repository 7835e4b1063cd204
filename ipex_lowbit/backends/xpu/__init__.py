def serves(device):
    return False


def require_device(device):
    pass
