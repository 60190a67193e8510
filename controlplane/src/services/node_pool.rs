use gpucloud_api::v1::node_pool_service_server::NodePoolService;
use gpucloud_api::v1::vm::OnPreempt;
use gpucloud_api::v1::*;
use gpucloud_common::ids::{self, NodePoolId};
use gpucloud_common::invalid;
use gpucloud_planner::placement::place_new;
use gpucloud_state::store::command::Action;
use gpucloud_state::{State, not_found, store};
use prost::Message;
use tonic::{Request, Response, Status};

use super::call::{Call, Reply, paginate};
use super::{Api, cluster_view};

impl<T: Message> Call<T> {
    fn pools<'a>(&'a self, state: &'a State) -> impl Iterator<Item = (&'a store::Cluster, &'a store::NodePool)> {
        let pools = |cluster: &'a store::Cluster| {
            state.kubernetes.node_pools.in_scope(&cluster.id, "").map(move |it| (cluster, it))
        };
        state.kubernetes.clusters.in_scope(self.tenant(), "").flat_map(pools)
    }

    fn find_pool<'a>(
        &'a self,
        state: &'a State,
        name: &str,
        cluster: &str,
    ) -> Result<(&'a store::Cluster, &'a store::NodePool), Status> {
        let within =
            (!cluster.is_empty()).then(|| state.kubernetes.clusters.find(self.tenant(), cluster)).transpose()?;
        let mut found = self.pools(state).filter(|(cluster, pool)| {
            [&pool.name, &pool.id].iter().any(|it| *it == name.trim()) && within.is_none_or(|it| it.id == cluster.id)
        });
        match (found.next(), found.next()) {
            (Some(_), Some(_)) => Err(invalid!("several clusters have a node pool {name}; give --cluster").into()),
            (only, _) => Ok(only.ok_or_else(|| not_found::<store::NodePool>(name))?),
        }
    }

    fn own_pool_id(&self, state: &State, name: &str, cluster: &str) -> Result<String, Status> {
        let (cluster, pool) = self.find_pool(state, name, cluster)?;
        self.caller.check_owns(state, &cluster.owned()).map(|()| pool.id.clone())
    }

    fn node_pool_view(&self, state: &State, (cluster, pool): (&store::Cluster, &store::NodePool)) -> NodePool {
        cluster_view::pool(state, &self.leader.sights.current(state, cluster), cluster, pool)
    }

    fn reply_with_node_pool(&self, name: &str, cluster: &str) -> Reply<NodePool> {
        self.reply(|state| Ok(self.node_pool_view(state, self.find_pool(state, name, cluster)?)))
    }
}

impl Call<CreateNodePoolRequest> {
    async fn plan(&self) -> Result<Action, Status> {
        let (CreateNodePoolRequest { name, scaling, .. }, asked) =
            (&self.message, self.message.vm.clone().unwrap_or_default());
        ids::check_name("node pool", name)?;
        let obstacle = match &asked {
            it if it.cluster.is_empty() => "a node pool needs a --cluster",
            it if !it.name.is_empty() => "a pool names its own nodes",
            it if !it.ssh_keys.is_empty() => "a pool takes no --ssh-key; its cluster's owner and the admins can log in",
            it if !it.volumes.is_empty() => "a volume is for one VM; give a pool a --share",
            it if it.on_preempt != 0 => "a pool always replaces a preempted node; leave --on-preempt out",
            _ => "",
        };
        if !obstacle.is_empty() {
            return Err(Status::invalid_argument(obstacle));
        }
        let on_preempt = if asked.spot { OnPreempt::Delete } else { OnPreempt::Stop }.into();
        let vm = self.new_vm(&CreateVmRequest { queue: true, on_preempt, ..asked })?;
        self.multiplied(vm.clone(), 2)?;
        let (spec, node) = (vm.spec.clone(), vm.node().clone());
        // It fails for what would wait in the queue for good.
        self.leader.placer.look(move |state, fleet, _| place_new(state, fleet, &[vm])).await??;
        Ok(Action::CreateNodePool(store::NodePool {
            id: NodePoolId::from_entropy(self.leader.ambient.entropy()).to_string(),
            name: name.clone(),
            cluster_id: node.cluster_id,
            spec,
            settings: node.settings,
            scaling: *scaling,
            ..store::NodePool::default()
        }))
    }
}

#[tonic::async_trait]
impl NodePoolService for Api {
    async fn create_node_pool(&self, request: Request<CreateNodePoolRequest>) -> Reply<NodePool> {
        let call = self.call(request)?;
        call.reply_with_node_pool(
            &call.once(async |request| call.leader.commit(request, call.plan().await?).await).await?,
            "",
        )
    }

    async fn get_node_pool(&self, request: Request<GetNodePoolRequest>) -> Reply<NodePool> {
        let call = self.call(request)?;
        call.reply_with_node_pool(&call.message.node_pool, &call.message.cluster)
    }

    async fn list_node_pools(&self, request: Request<ListNodePoolsRequest>) -> Reply<ListNodePoolsResponse> {
        let call = self.call(request)?;
        // A space sorts before all that a name can have.
        let key = |(cluster, pool): &(&store::Cluster, &store::NodePool)| format!("{} {}", cluster.name, pool.name);
        call.reply(|state| {
            let from =
                |first: &str| Vec::from_iter(call.pools(state).filter(|it| key(it).as_str() >= first)).into_iter();
            let (page, next_page_token) = paginate(&call.message.page, from, key);
            let node_pools = page.into_iter().map(|found| call.node_pool_view(state, found)).collect();
            Ok(ListNodePoolsResponse { node_pools, next_page_token })
        })
    }

    async fn update_node_pool(&self, request: Request<UpdateNodePoolRequest>) -> Reply<NodePool> {
        let call = self.call(request)?;
        let UpdateNodePoolRequest { node_pool, cluster, scaling } = &call.message;
        let id = call.commit(|state| {
            let node_pool = call.own_pool_id(state, node_pool, cluster)?;
            Ok(Action::UpdateNodePool(UpdateNodePoolRequest { node_pool, cluster: String::new(), scaling: *scaling }))
        });
        call.reply_with_node_pool(&id.await?, "")
    }

    async fn delete_node_pool(&self, request: Request<DeleteNodePoolRequest>) -> Reply<DeleteNodePoolResponse> {
        let call = self.call(request)?;
        let DeleteNodePoolRequest { node_pool, cluster } = &call.message;
        let id = call.commit(|state| call.own_pool_id(state, node_pool, cluster).map(Action::DeleteNodePool)).await?;
        Ok(Response::new(DeleteNodePoolResponse { id }))
    }
}
