"""Every way in which a tree gets to a place, as a function of the two."""

import jplace


def through_the_store(tree, place):
    with jplace.OffloadStore(place, "16MiB") as store:
        store["tree"] = tree
        with store.resident("tree") as resident:
            return resident


def through_the_engine(tree, place):
    with jplace.create_engine() as engine:
        return engine.wait_for_var(
            engine.compute(lambda x: x, engine.new_variable(tree), place=place)
        )


WAYS = {
    "put": lambda tree, place: jplace.put(jplace.put(tree, "gpu_pinned"), place),
    "copy": jplace.copy,
    "copy_async": lambda tree, place: jplace.copy_async(tree, place).result(),
    "prefetch": lambda tree, place: next(jplace.prefetch([tree], place)),
    "submit": lambda tree, place: (
        jplace.DeviceContextPool.instance().get(place).submit(lambda x: x, tree).result()
    ),
    "store": through_the_store,
    "engine": through_the_engine,
}


# A job gets an object that JAX does not know as it is.
TRANSFERS = {name: way for name, way in WAYS.items() if name not in ("submit", "engine")}
# Those that take any target.
CALLS = {
    "put": jplace.put,
    "copy": jplace.copy,
    "copy_async": lambda tree, target: jplace.copy_async(tree, target).result(),
    "prefetch": lambda tree, target: next(jplace.prefetch([tree], target)),
    "place_outputs": lambda tree, target: jplace.place_outputs(lambda: tree, target)(),
}
