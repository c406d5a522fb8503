"""Other ways to compute what `prepare` emits, which itself may never change."""

from schedlib.forms.bounds import BOUNDS
from schedlib.forms.channels_first import CHANNELS_FIRST
from schedlib.forms.concatenations import IN_PLACE
from schedlib.forms.epilogues import PAST_RESHAPES
from schedlib.forms.integers import INTEGERS
from schedlib.forms.layouts import LAYOUTS
from schedlib.forms.long_chains import LONG_CHAINS
from schedlib.forms.offset import OFFSET_CONV, OFFSET_DENSE
from schedlib.forms.phases import PHASES
from schedlib.forms.recurrent import BY_STEPS
from schedlib.forms.rounded import ROUNDED_ONCE
from schedlib.forms.split_depth import SPLIT_PRODUCT, SPLIT_SUM
from schedlib.forms.tables import TABLES
from schedlib.forms.whole_groups import WHOLE_GROUPS
from schedlib.kernels.attention.form import FUSED_ATTENTION
from schedlib.kernels.experts.form import ROUTED
from schedlib.kernels.scatter.form import DIRECT_SCATTERS
from schedlib.kernels.whole_tiles.form import IN_PARTS
from schedlib.kernels.winograd.form import WINOGRAD, WINOGRAD_4

# A work dir knows a form of a module by the graph that it gives, so a new one goes last.
_IN_ORDER = (
    INTEGERS,
    BOUNDS,
    ROUNDED_ONCE,
    FUSED_ATTENTION,
    ROUTED,
    DIRECT_SCATTERS,
    PHASES,
    LAYOUTS,
    TABLES,
    LONG_CHAINS,
    PAST_RESHAPES,
    CHANNELS_FIRST,
    WINOGRAD,
    WINOGRAD_4,
    OFFSET_DENSE,
    OFFSET_CONV,
    WHOLE_GROUPS,
    SPLIT_PRODUCT,
    SPLIT_SUM,
    *IN_PARTS,
    IN_PLACE,
    BY_STEPS,
)
FORMS = {form.name: form for form in _IN_ORDER}
WINOGRAD_FORMS = WINOGRAD.name, WINOGRAD_4.name
