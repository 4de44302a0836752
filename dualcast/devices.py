"""Which of this machine's GPUs torch can use. Importing this does not import torch."""

import logging

log = logging.getLogger("dualcast")


def gpu_faults() -> dict[str, str | None]:
    """Each GPU by its name, with why it cannot be used, or None if it can."""
    import torch

    # The count includes cards that cannot start.
    names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    try:
        if names:
            torch.cuda.init()
    except RuntimeError as error:
        return dict.fromkeys(names, str(error).partition(". ")[0])
    built = [own[3:].rstrip("af") for own in torch.cuda.get_arch_list() if own.startswith("sm_")]
    oldest = divmod(min(map(int, built), default=0), 10)
    fault = "this build of torch needs compute capability {}.{} or more".format(*oldest)
    return {name: fault if torch.cuda.get_device_capability(name) < oldest else None for name in names}


def usable_gpus() -> list[str]:
    """What a default may choose from. The log says why any other GPU is passed over."""
    faults = gpu_faults()
    for name, fault in faults.items():
        if fault:
            log.warning("%s is not used: %s", name, fault)
    return [name for name, fault in faults.items() if not fault]
