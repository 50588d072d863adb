from . import blocks as blocks
from . import media as media
from . import text as text
