"""A tiny shop. To say where an order is, a lane must feed one tool's result to the other."""

from olane import tool

ORDERS = {
    "A17": {"item": "teapot", "tracking_number": "ZX-4081"},
    "B42": {"item": "desk lamp", "tracking_number": "QM-7730"},
}
PARCELS = {
    "ZX-4081": {"city": "Rotterdam", "arrives": "Friday"},
    "QM-7730": {"city": "Lyon", "arrives": "Monday"},
}


@tool(read_only=True)
def get_order(order_id: str) -> dict[str, str]:
    """Look up an order's item and tracking number."""
    if order_id not in ORDERS:
        raise LookupError(f"There is no order {order_id}.")
    return ORDERS[order_id]


@tool(read_only=True)
def track_parcel(tracking_number: str) -> dict[str, str]:
    """Say which city a parcel is in and when it arrives, given its order's tracking number."""
    if tracking_number not in PARCELS:
        raise LookupError(f"{tracking_number} is not a tracking number. An order has one.")
    return PARCELS[tracking_number]
