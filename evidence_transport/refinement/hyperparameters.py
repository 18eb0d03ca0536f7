"""Hyperparameters of refinement. The loss is summed over the rays of a batch, and the epsilons are scaled for that."""

# The range of the initial logits. A lower logit would receive no gradient.
MIN_INITIAL_LOGIT = -8.0
MAX_INITIAL_LOGIT = 4.0
INITIAL_DENSITY_LOGIT = -4.0  # fills an initial state that has no higher logit
HULL_LOGIT_RANGE = -4.0, -3.0  # the initial logits inside the visual hull
MIN_OPTICAL_THICKNESS = 0.01  # cells below this are skipped, unless a neighbour exceeds it
MIN_WEIGHT = 1e-3
OCCUPANCY_UPDATE_INTERVAL = 25  # steps

# HARMONICS_LEARNING_RATE applies to the coefficients above degree 0.
LOGIT_LEARNING_RATE = 0.7
COLOR_LEARNING_RATE = 0.8
HARMONICS_LEARNING_RATE = 0.35
# The learning rates decay by this factor in a fit of DECAY_STEPS steps, and further in a longer one.
LEARNING_RATE_DECAY = 0.35
DECAY_STEPS = 200
LOGIT_EPSILON, COLOR_EPSILON = 2e-4, 2e-3  # limit the update of a cell with a very small gradient

SMOOTHNESS_WEIGHT = 2e-5  # the weight of a Huber loss between neighbouring logits
DISTORTION_WEIGHT = 0.002  # the weight of the distortion divided by the depth
# With more views than this, those two weights and the epsilons are inversely proportional to the view count.
REGULARIZATION_VIEW_COUNT = 20
OPACITY_WEIGHT = 0.1  # the weight of the squared error of a ray's opacity
DEPTH_PRIOR_WEIGHT = 0.1  # the weight of a Huber loss on the relative deviation from the initial depth
DEPTH_PRIOR_HUBER_DELTA = 0.02  # the deviation at which that loss becomes linear
DEPTH_PRIOR_VIEW_COUNT = 12  # that loss decays with more views, which constrain the depth themselves
# Where the initial depth is unconfirmed, it also decays beyond this view count, with this power.
UNCONFIRMED_PRIOR_VIEW_COUNT, UNCONFIRMED_PRIOR_EXPONENT = 8, 3

CELL_PIXELS = 0.85  # the edge of a final cell, in pixels at the median depth
MIN_TRAINED_WEIGHT = 0.02  # the summed ray weight above which a cell and its neighbours are trained in the next stage
# With a nested grid: the factor on the default steps, and the fraction of all steps that fits the nested grid.
NESTED_STEP_FACTOR, NESTED_STEP_FRACTION = 1.5, 0.65
STAGES = (0.6, 0.3), (1.0, 0.7)  # per stage: the fraction of the final resolution, and of the steps
