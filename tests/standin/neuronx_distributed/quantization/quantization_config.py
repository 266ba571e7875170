def get_default_per_channel_custom_qconfig_dict():
    return {"quantization_type": "per_channel_symmetric"}
