from ninja import Router

router = Router(tags=["long-term memory"])
