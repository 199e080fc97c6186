def generate_pjrt_gpu_plugin_options():
    return {}


def make_c_api_client(plugin_name, options=None):
    return options
