from ninja import Router

router = Router(tags=["large values"])
