//! The commands of this part of the state, and their lines in the audit trail.

use std::ops::ControlFlow;

use crate::store::Happening;
use crate::store::command::Action;
use crate::{Applied, State};

impl State {
    /// Applies a command of this part, and passes any other on.
    pub(crate) fn apply_to_kubernetes(&mut self, action: Action) -> ControlFlow<Applied, Action> {
        ControlFlow::Break(match action {
            Action::CreateCluster(create) => self.create_cluster(create),
            Action::ReattachCluster(cluster) => self.reattach_cluster(cluster),
            Action::DeleteCluster(id) => self.delete_cluster(&id),
            Action::ForgetCluster(id) => self.forget_cluster(&id),
            Action::CreateNodePool(pool) => self.create_node_pool(pool),
            Action::UpdateNodePool(update) => self.update_node_pool(update),
            Action::DeleteNodePool(id) => self.delete_node_pool(&id),
            Action::ScalePool(scale) => self.scale_pool(scale),
            Action::ReleaseNode(release) => self.release_node(release),
            Action::ReleaseClaims(id) => self.release_claims(&id),
            other => return ControlFlow::Continue(other),
        })
    }

    /// The audit event of a command of this part. The cloud's routine has none.
    pub(crate) fn describe_in_kubernetes(&self, action: &Action, _tenant_id: &str) -> Option<Happening> {
        let owned = |verb: &str, id: &str| self.possession(id).ok().map(|owned| Happening::to(&owned, verb));
        let pool = |verb: &str, id: &str| {
            Some(Happening::to(&self.owned_pool(self.kubernetes.node_pools.require(id).ok()?)?, verb))
        };
        Some(match action {
            Action::CreateCluster(create) => {
                let cluster = create.cluster.as_ref()?;
                Happening::to(&cluster.owned(), if cluster.is_attached() { "attach" } else { "create" })
            }
            Action::ReattachCluster(cluster) => owned("attach", &cluster.id)?.because("again"),
            Action::DeleteCluster(id) => owned("delete", id)?,
            Action::CreateNodePool(new) => Happening::to(&self.owned_pool(new)?, "create"),
            Action::UpdateNodePool(update) => pool("update", &update.node_pool)?,
            Action::DeleteNodePool(id) => pool("delete", id)?,
            Action::ScalePool(scale) => {
                pool("scale", &scale.id)?.because(format!("from {} to {}", scale.old_size, scale.size))
            }
            _ => return None,
        })
    }
}
