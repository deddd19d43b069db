"""The seven panel layouts, and the values that an object's attributes can take."""

from dataclasses import dataclass
from itertools import product

PANELS = 16  # Eight context panels, then the candidates.
CANDIDATES = 8
PANEL_SIDE = 160

# An attribute's level is an index into its tuple below.
CORNERS = (3, 4, 5, 6, 0)  # The Type attribute; a circle has no corners.
SIZES = (0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
GREYS = (255, 224, 196, 168, 140, 112, 84, 56, 28, 0)
ANGLES = (-135, -90, -45, 0, 45, 90, 135, 180)


@dataclass(frozen=True)
class Component:
    """Square slots that share a set of rules. Centres are (row, column); all lengths are fractions of the panel."""

    name: str
    layout_name: str
    centres: tuple[tuple[float, float], ...]
    side: float
    sizes: range = range(len(SIZES))
    colors: range = range(len(GREYS))

    @property
    def slots(self) -> int:
        return len(self.centres)

    @property
    def levels(self) -> dict[str, range]:
        return {"Type": range(len(CORNERS)), "Size": self.sizes, "Color": self.colors}


@dataclass(frozen=True)
class Configuration:
    name: str
    folder: str
    structure: str
    components: tuple[Component, ...]


def _grid(*coordinates: float) -> tuple[tuple[float, float], ...]:
    return tuple(product(coordinates, coordinates))


_CENTER = Component("Grid", "Center_Single", _grid(0.5), 1)
_FOUR = Component("Grid", "Distribute_Four", _grid(0.25, 0.75), 0.5)
_NINE = Component("Grid", "Distribute_Nine", _grid(0.16, 0.5, 0.83), 0.33)
_LEFT = Component("Left", "Left_Center_Single", ((0.5, 0.25),), 0.5)
_RIGHT = Component("Right", "Right_Center_Single", ((0.5, 0.75),), 0.5)
_UP = Component("Up", "Up_Center_Single", ((0.25, 0.5),), 0.5)
_DOWN = Component("Down", "Down_Center_Single", ((0.75, 0.5),), 0.5)
_OUTER = Component("Out", "Out_Center_Single", _grid(0.5), 1, sizes=range(3, 6), colors=range(1))
_INNER = Component("In", "In_Center_Single", _grid(0.5), 0.33)
_INNER_FOUR = Component("In", "In_Distribute_Four", _grid(0.42, 0.58), 0.15, sizes=range(2, 6))

CONFIGURATIONS = (
    Configuration("Center", "center_single", "Singleton", (_CENTER,)),
    Configuration("2x2Grid", "distribute_four", "Singleton", (_FOUR,)),
    Configuration("3x3Grid", "distribute_nine", "Singleton", (_NINE,)),
    Configuration("Left-Right", "left_center_single_right_center_single", "Left_Right", (_LEFT, _RIGHT)),
    Configuration("Up-Down", "up_center_single_down_center_single", "Up_Down", (_UP, _DOWN)),
    Configuration("Out-InCenter", "in_center_single_out_center_single", "Out_In", (_OUTER, _INNER)),
    Configuration("Out-InGrid", "in_distribute_four_out_center_single", "Out_In", (_OUTER, _INNER_FOUR)),
)
