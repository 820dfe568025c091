"""Whether an English model can read a text. Short texts say little, so English is assumed unless there is a sign."""

import re

_ENGLISH = """about and any are at be been but by can could did does for from get had has have help how i if is it its
    my need not of on or our please should thanks that the their there they this to want we were what when where which
    who why will with would you your"""
# The commonest words of other languages in the Latin script, less those that English has too.
_OTHERS = {
    "Dutch": "deze dit een hebben heeft het hoe ik maar mijn naar niet ook voor waar waarom wat wij worden zijn",
    "French": """aux avec avez bonjour ce ces cette dans des du elle est et je la le les ma merci mes mon ne nous pas
        peux pourquoi pouvez quand que quel quelle qui sont suis sur un une veux vos votre vous""",
    "German": """aber auch auf aus bei bitte danke das dem den der die ein eine einem einen einer es gibt guten habe
        haben hallo ich ihr ihre ist kann kein keine mein meine meinem meinen meiner mich mir mit nach nicht noch oder
        sich sie sind und vom von wann warum wenn wie wir wird wo wurde zu zum zur""",
    "Indonesian": "ada anda apa apakah bagaimana bisa dari dengan ingin ini itu saya sudah tidak untuk yang",
    "Italian": "che ciao della di dov gli grazie il mia mio nel perché posso questo sono vorrei",
    "Polish": "czy dla gdzie jak jest mój moje na nie się",
    "Portuguese": "da meu minha não obrigado olá onde quero um uma você",
    "Spanish": "cómo de del dónde el en esta está gracias hola las los mi para pero por puedo qué quiero tengo una",
    "Swedish": "att det ett för hur inte jag kan och på är",
    "Turkish": "benim bir bu için ile istiyorum merhaba nasıl neden nerede",
}
OTHER_FUNCTION_WORDS = frozenset(" ".join(_OTHERS.values()).split())

_ENGLISH_WORDS = frozenset(_ENGLISH.split())
_WORD = re.compile(r"[^\W\d_]+")
_PROSE_WORD = re.compile(
    r"(?<![\w./@\"=-])[^\W\d_]+(?![\w/@=]|\.\w)"
)  # no part of an address, a path or a name in code
_NOT_LATIN = re.compile("[^\0-\u024f\u1e00-\u1eff]")


def may_be_english(text: str) -> bool:
    letters = "" if text.isascii() else "".join(_WORD.findall(text))
    if len(_NOT_LATIN.findall(letters)) > 0.2 * len(letters):
        return False
    found = enumerate(_PROSE_WORD.findall(text))
    words = {word.lower() for at, word in found if at == 0 or word.islower() or word == "I"}  # the rest may be names
    foreign = sum(word in OTHER_FUNCTION_WORDS or not word.isascii() for word in words)
    return foreign <= len(words & _ENGLISH_WORDS)
