"""Train one XGBoost model on data that is spread over all workers."""

import sys

import dask.dataframe as dd
from distributed import Client
from distributed.comm import get_address_host
from xgboost import collective
from xgboost import dask as dxgb

source, target = sys.argv[1:]

with Client() as client:
    trips = dd.read_parquet(source)
    data = dxgb.DaskQuantileDMatrix(client, trips[["distance", "minutes"]], trips.fare)
    # XGBoost opens connections of its own. Put them on the scheduler's network.
    host = get_address_host(client.scheduler.address)
    trained = dxgb.train(
        client,
        {"objective": "reg:squarederror", "max_depth": 4},
        data,
        num_boost_round=50,
        coll_cfg=collective.Config(tracker_host_ip=host),
    )

trained["booster"].save_model(target)
print(f"saved the model to {target}")
