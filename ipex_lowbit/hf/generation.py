def generate(model, *args, **kwargs):
    return type(model).generate(model, *args, **kwargs)
