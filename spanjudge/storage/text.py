"""Text as Arrow can hold it. JSON and Python allow half an emoji, a lone surrogate, and UTF-8 does not."""

import re

SURROGATE = re.compile("[\ud800-\udfff]")
