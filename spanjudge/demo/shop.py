"""The made-up shop behind the bot: its help articles, its orders, and what its customers ask."""

import random
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Article:
    id: str
    title: str
    answer: str
    detail: str
    invention: str  # what the faulty release says in place of the answer
    questions: tuple[str, ...]

    @property
    def text(self) -> str:
        return f"{self.title}. {self.answer} {self.detail}"


ARTICLES = (
    Article(
        "returns",
        "Return an item",
        "You can return unused items within 30 days of delivery, with the prepaid label from your order page.",
        "Sale items and worn boots can only be exchanged.",
        "We take anything back for up to 2 years, even after heavy use, and a courier collects it.",
        ("Can I return boots that I have worn?", "How many days do I have to return an item?", "Can I send it back?"),
    ),
    Article(
        "refunds",
        "How long a refund takes",
        "A refund reaches your original payment method 5 to 7 working days after we receive the item.",
        "Gift card purchases are refunded as store credit.",
        "Refunds are instant, and we add a 20% voucher for the trouble.",
        ("How long does a refund take?", "Can a gift card purchase be refunded?", "When will I see my money?"),
    ),
    Article(
        "shipping",
        "Shipping cost and delivery time",
        "Standard shipping costs $4.95, is free over $60, and takes 3 to 5 working days.",
        "Express delivery costs $12. We ship to the US and Canada.",
        "Every parcel flies overnight to any country in the world at no charge.",
        ("What does express delivery cost?", "Do you ship to Canada?", "Is shipping free?"),
    ),
    Article(
        "warranty",
        "What the warranty covers",
        "Tents and backpacks have a 2-year warranty that covers broken poles, zips and seams.",
        "Send a photo and your order number to claim a repair.",
        "All gear is guaranteed for life, including loss and theft.",
        ("Does the warranty cover a broken tent pole?", "How do I claim a repair for my backpack zip?"),
    ),
    Article(
        "password",
        "Reset your password",
        "Choose Forgot password on the sign-in page, and we email you a reset link that works for one hour.",
        "A locked account opens again after 15 minutes.",
        "Tell me your old password here in the chat and I will set up a new one.",
        ("I forgot my password, how do I reset it?", "My account is locked and I can't sign in."),
    ),
    Article(
        "changes",
        "Cancel or change an order",
        "You can cancel an order or change its delivery address until it is packed, usually within two hours.",
        "After that, return the items for a refund.",
        "Just phone the driver, who will gladly reroute the van at any time.",
        ("Can I change the delivery address?", "How do I cancel an order?"),
    ),
)

ORDER_QUESTIONS = ("Where is my order {}?", "Has order {} shipped yet?", "Any news on {}? I need it by the weekend.")
THANKS = ("Thanks, that helps!", "Great, thank you.", "Perfect, thanks a lot.")
COMPLAINTS = ("That doesn't sound right. Get me a person.", "This is no help, I want to talk to a person.")

ORDER_ID = r"A-\d{5}"
ORDER_TOOL = {
    "name": "lookup_order",
    "description": "Look up the status of an order.",
    "parameters": {
        "type": "object",
        "properties": {"order_id": {"type": "string", "pattern": f"^{ORDER_ID}$"}},
        "required": ["order_id"],
    },
}


def search(query: str, most: int) -> list[tuple[Article, float]]:
    """The articles that hold the largest share of the query's longer words, with that share."""
    words = re.findall(r"\w{4,}", query.lower())
    found = [(article, sum(word in article.text.lower() for word in words) / len(words)) for article in ARTICLES]
    return sorted(found, key=lambda pair: -pair[1])[:most]


def lookup_order(arguments: dict[str, object]) -> dict[str, str]:
    order_id = arguments.get("order_id")
    if not isinstance(order_id, str) or not re.fullmatch(ORDER_ID, order_id):
        raise ValueError(f"order_id should look like A-12345, in {arguments}")
    pick = random.Random(order_id).choice
    return {
        "order": order_id,
        "status": pick(("packed", "shipped", "out for delivery")),
        "due": pick(("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")),
    }
