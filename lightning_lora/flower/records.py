"""Putting a payload's bytes into Flower's messages."""

from flwr.app import Array, ArrayRecord, Message, MessageType, RecordDict

from lightning_lora.sites.payloads import Request

MESSAGE_TYPES = {
    Request.DESCRIBE: MessageType.QUERY,
    Request.TRAIN: MessageType.TRAIN,
    Request.EVALUATE: MessageType.EVALUATE,
    Request.FINISH: f"{MessageType.QUERY}.finish",
}
_KEY = "payload"
_NUMBER_BYTES = 8


def payload_record(data: bytes) -> RecordDict:
    """Return a message's content. It holds an array, since Flower sends only arrays in pieces."""
    array = Array(dtype="uint8", shape=(len(data),), stype="safetensors", data=data)
    return RecordDict({_KEY: ArrayRecord({_KEY: array})})


def payload_bytes(message: Message) -> bytes:
    """Return the payload in a message. Without one the bytes are empty, which its receiver refuses as malformed."""
    record = message.content.array_records.get(_KEY)
    return record[_KEY].data if record is not None and _KEY in record else b""


def content_bytes(content: RecordDict) -> int:
    """Return the size of a message's content."""
    # Flower's own count of a config record raises an error for an empty string.
    entries: list[object] = [entry for record in content.config_records.values() for entry in record.values()]
    values = (value for entry in entries for value in (entry if isinstance(entry, list) else [entry]))
    value_bytes = sum(len(value) if isinstance(value, str | bytes) else _NUMBER_BYTES for value in values)
    array_bytes = sum(record.count_bytes() for record in content.array_records.values())
    return value_bytes + array_bytes + sum(record.count_bytes() for record in content.metric_records.values())
