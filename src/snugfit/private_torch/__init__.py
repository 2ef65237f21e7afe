"""Wraps every use of PyTorch's private interfaces. Each name here has a test of its own."""

from snugfit.private_torch.autograd import *
from snugfit.private_torch.dispatch import *
from snugfit.private_torch.fakes import *
from snugfit.private_torch.generator import *
from snugfit.private_torch.mimalloc import *
from snugfit.private_torch.modules import *
from snugfit.private_torch.operators import *
from snugfit.private_torch.optimizers import *
from snugfit.private_torch.storages import *
from snugfit.private_torch.symints import *
