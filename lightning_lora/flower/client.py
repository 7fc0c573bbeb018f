"""The ``ClientApp`` of a site."""

from collections.abc import Callable
from functools import partial

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from lightning_lora.flower.records import payload_bytes, payload_record
from lightning_lora.flower.secure_aggregation import masked_reply
from lightning_lora.sites.payloads import Request
from lightning_lora.sites.site import Site, report_failure


def make_client_app(find_site: Callable[[Context], Site]) -> ClientApp:
    """Return an app that passes each message to the site that ``find_site`` gives for the node."""

    def answer(request: Request, message: Message, context: Context) -> Message:
        try:
            site = find_site(context)
            # The site's own copy of the rules decides this, so the coordinator cannot ask for an unmasked update.
            if request is Request.TRAIN and site.federation.secure_aggregation:
                return masked_reply(site, message, context)
            reply = site.answer(request, payload_bytes(message))
        except Exception as error:  # Flower would send the error's text to the coordinator.
            reply = report_failure(error)
        return Message(payload_record(reply.encode()), reply_to=message)

    app = ClientApp()
    app.query()(partial(answer, Request.DESCRIBE))
    app.train()(partial(answer, Request.TRAIN))
    app.evaluate()(partial(answer, Request.EVALUATE))
    app.query("finish")(partial(answer, Request.FINISH))
    return app
