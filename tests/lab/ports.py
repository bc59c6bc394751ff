"""RDMA ports as sysfs shows them."""


def write_port(root, device, state="4: ACTIVE", rate="200 Gb/sec (4X HDR)", counters=None, hw_counters=None):
    port = root / device / "ports/1"
    files = {"state": state, "rate": rate, "link_layer": "InfiniBand"}
    for folder, values in (("counters", counters), ("hw_counters", hw_counters)):
        files |= {f"{folder}/{name}": value for name, value in (values or {}).items()}
    for name, value in files.items():
        (port / name).parent.mkdir(parents=True, exist_ok=True)
        (port / name).write_text(f"{value}\n")
    return port
