"""Other ways to compute what `prepare` emits, which itself may never change."""

from schedlib.forms.offset import OFFSET_CONV, OFFSET_DENSE
from schedlib.forms.winograd import WINOGRAD

FORMS = {form.name: form for form in (WINOGRAD, OFFSET_DENSE, OFFSET_CONV)}
