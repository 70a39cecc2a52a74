"""The address of a System One server, however much of its route a user writes."""


def get_base_url(url: str) -> str:
    return url.rstrip("/").removesuffix("/systemone").removesuffix("/v1")
