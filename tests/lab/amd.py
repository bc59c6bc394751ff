"""AMD's GPUs as the kernel shows them."""


def write_gpus(classes, devices, near):
    """`classes` is to be /sys/class, and `devices` /dev/dri. GPU i is near the CPU `near[i]`."""
    files = {"kfd/kfd/topology/nodes/0/properties": "cpu_cores_count 64\nsimd_count 0\ndrm_render_minor 0"}
    devices.mkdir(parents=True)
    for index, cpu in enumerate(near):
        minor = 128 + index
        (devices / f"renderD{minor}").touch()
        (devices / f"renderD{minor}").chmod(0o666)
        # From 9, since the numbers do not sort as text.
        properties = f"simd_count 440\ndrm_render_minor {minor}\nunique_id {0xABC0 + index}"
        files[f"kfd/kfd/topology/nodes/{9 + index}/properties"] = properties
        files[f"drm/renderD{minor}/device/local_cpus"] = f"00000000,{1 << cpu:08x}"
        files[f"drm/renderD{minor}/device/mem_info_vram_total"] = 64 * 2**30
    for name, content in files.items():
        (classes / name).parent.mkdir(parents=True, exist_ok=True)
        (classes / name).write_text(f"{content}\n")
