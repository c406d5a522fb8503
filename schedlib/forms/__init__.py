"""Other ways to compute what `prepare` emits, which itself may never change."""

from schedlib.forms.attention import fuse_attention
from schedlib.forms.layouts import keep_layouts
from schedlib.forms.offset import OFFSET_CONV, OFFSET_DENSE
from schedlib.forms.phases import split_by_phase
from schedlib.forms.tables import tabulate
from schedlib.forms.whole_groups import WHOLE_GROUPS
from schedlib.forms.winograd import WINOGRAD

FORMS = {form.name: form for form in (WINOGRAD, OFFSET_DENSE, OFFSET_CONV, WHOLE_GROUPS)}
# Those that regroup a whole graph, in order. Each returns its module itself if it does not apply.
GRAPH_FORMS = (fuse_attention, split_by_phase, keep_layouts, tabulate)
