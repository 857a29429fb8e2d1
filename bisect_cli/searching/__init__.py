"""What brings a fault on. Not named `search`, which is the public function.

`subsets`, `lines`, `settings`, `inputs` and `precision` are pure: an oracle in, a result out. They keep three rules.
A smaller case counts only if it fails in the same place. A trial that cannot run is neither good nor bad. Every
value that they return was tried.
"""
