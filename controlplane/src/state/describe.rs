//! What each command is called in the audit trail.

use gpucloud_api::link::gpu_order::Goal;
use gpucloud_api::link::storage_order::Kind;
use gpucloud_api::v1::UpdateTenantRequest;
use gpucloud_api::v1::api_token::Kind as TokenKind;
use gpucloud_api::v1::user::Role;
use gpucloud_common::money::format_money;
use gpucloud_common::units::format_mib;

use super::audit::{about, happening};
use super::store::command::Action;
use super::store::{Happening, Offer, Vm};
use super::{CLOUD, Object, State};

fn creation(first: &Vm, count: usize) -> Happening {
    let kind = if first.spec().spot { "spot" } else { "on-demand" };
    let others = if count > 1 { format!(", with {} more like it", count - 1) } else { String::new() };
    Happening::to(&first.owned(), "create").because(format!("{kind}, GPUs: {}{others}", first.spec().gpu()))
}

fn role_name(role: Role) -> String {
    role.as_str_name().to_lowercase()
}

fn tenant_changes(update: &UpdateTenantRequest) -> String {
    let changes = [
        update.requests_per_second.map(|rate| format!("{rate} requests a second")),
        update.allowed_ranges.as_ref().map(|ranges| format!("allowed ranges [{}]", ranges.values.join(", "))),
        update.bridge.as_ref().map(|bridge| format!("bridge {bridge:?}")),
        update.weight.map(|weight| format!("weight {weight}")),
        update.vm_limits.map(|_| "limits of its VMs".to_owned()),
    ];
    changes.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

impl State {
    /// Taken before the command is applied, while what it deletes still has a name. `None` for the cloud's routine.
    pub(super) fn describe(&self, action: &Action, tenant_id: &str) -> Option<Happening> {
        let owned = |verb: &str, id: &str| self.possession(id).ok().map(|owned| Happening::to(&owned, verb));
        let provider = |pool: &str| self.pool(pool).map_or(CLOUD, |pool| &pool.tenant_id);
        let provider_of = |id: &str| self.hosts.require(id).map_or(CLOUD, |host| provider(&host.pool));
        let issuer = |id: &str| self.join_tokens.require(id).map_or(CLOUD, |token| provider(&token.pool_id));
        let host = |verb: &str, id: &str| about(&self.hosts, &format!("host.{verb}"), provider_of(id), id);
        let offer =
            |verb: &str, it: &Offer| happening(&format!("offer.{verb}"), provider(&it.pool_id), &it.id, &it.gpu);
        let money = |micros| format_money(micros, self.currency());
        let pool =
            |verb: &str, id: &str| Some(Happening::to(&self.owned_pool(self.node_pools.require(id).ok()?)?, verb));
        let user_name = |id: &str| self.users.require(id).map_or("", Object::name);
        Some(match action {
            Action::AddSshKey(key) => happening("ssh-key.add", tenant_id, &key.id, &key.name).because(&key.fingerprint),
            Action::DeleteSshKey(id) => about(&self.ssh_keys, "ssh-key.delete", tenant_id, id),
            Action::CreateVm(create) => creation(create.vm.as_ref()?, 1),
            Action::CreateVms(create) => creation(create.vms.first()?.vm.as_ref()?, create.vms.len()),
            Action::CreateImage(image) => Happening::to(&image.into(), "create"),
            Action::DeleteImage(key) => Happening::to(&self.images.get(key)?.into(), "delete"),
            Action::CreateJob(create) => {
                let job = create.job.as_ref()?;
                let detail =
                    format!("nodes: {}, GPUs of each: {}", job.vm_ids.len(), job.gpu.clone().unwrap_or_default());
                happening("job.create", &job.tenant_id, &job.id, &job.name).because(detail)
            }
            Action::CancelJob(id) => Happening::to(&self.owned_job(self.jobs.require(id).ok()?), "cancel"),
            Action::DeleteJob(id) => Happening::to(&self.owned_job(self.jobs.require(id).ok()?), "delete"),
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
            Action::SetQuota(set) if set.user_id.is_empty() => {
                about(&self.tenants, "quota.set", &set.tenant_id, &set.tenant_id)
            }
            Action::SetQuota(set) => about(&self.users, "quota.set", &set.tenant_id, &set.user_id),
            Action::SetTimeouts(set) => {
                about(&self.tenants, "tenant.update", &set.tenant_id, &set.tenant_id).because("timeouts of its VMs")
            }
            Action::ConfigureHost(update) => host("update", &update.host),
            Action::SetCircuit(set) => {
                happening("circuit.set", CLOUD, &set.name, &set.name).because(format!("{} W", set.limit_watts))
            }
            Action::DeleteCircuit(name) => happening("circuit.delete", CLOUD, name, name),
            Action::StartVm(start) if start.only_if_queued => return None,
            Action::StartVm(start) => owned("start", &start.id)?,
            Action::StopVm(stop) => owned("stop", &stop.id)?.because(if stop.force { "by force" } else { "" }),
            Action::RebootVm(id) => owned("reboot", id)?,
            Action::PreemptVm(id) => owned("preempt", id)?,
            Action::DeleteVm(id) => owned("delete", id)?,
            Action::UpdateVm(update) => owned("update", &update.id)?,
            Action::CreateStore(store) if store.directory.as_ref().is_some_and(|directory| directory.granted) => {
                Happening::to(&store.owned(), "grant")
            }
            Action::CreateStore(store) => Happening::to(&store.owned(), "create"),
            Action::GrowStore(grow) => owned("grow", &grow.id)?.because(format!("to {}", format_mib(grow.size_mib))),
            Action::DeleteStore(delete) => owned("delete", &delete.id)?,
            Action::UseSnapshot(change) => {
                let verb = match change.kind() {
                    Kind::Snapshot => "snapshot",
                    Kind::Restore => "restore",
                    _ => "delete-snapshot",
                };
                owned(verb, &change.volume_id)?.because(&change.name)
            }
            Action::AttachVolume(attach) => owned("attach", &attach.volume_id)?
                .because(format!("to {}", self.vms.require(&attach.vm_id).ok()?.name)),
            Action::DetachVolume(id) => owned("detach", id)?,
            Action::Move(wish) => owned("move", &wish.id)?.because(format!("to {}", self.host_name(&wish.host_id))),
            Action::CancelMove(id) => owned("cancel-move", id)?,
            Action::AddFilesystem(new) => happening("filesystem.add", CLOUD, &new.id, &new.name).because(&new.path),
            Action::UpdateShare(update) => owned("update", &update.share)?,
            Action::UpdateFilesystem(update) => {
                about(&self.filesystems, "filesystem.update", CLOUD, &update.filesystem)
            }
            Action::RemoveFilesystem(id) => about(&self.filesystems, "filesystem.remove", CLOUD, id),
            Action::SetOwner(set) => owned("give", &set.id)?.because(format!("to {}", user_name(&set.user_id))),
            Action::CreateTenant(tenant) => happening("tenant.create", &tenant.id, &tenant.id, &tenant.name),
            Action::UpdateTenant(update) => {
                about(&self.tenants, "tenant.update", &update.tenant, &update.tenant).because(tenant_changes(update))
            }
            Action::DeleteTenant(id) => about(&self.tenants, "tenant.delete", id, id),
            Action::AddUser(enrol) => {
                happening("user.add", &enrol.tenant_id, &enrol.id, &enrol.name).because(role_name(enrol.role()))
            }
            Action::SetRole(change) => match change.role() {
                Role::Unspecified => about(&self.users, "user.remove", &change.tenant_id, &change.user_id),
                role => about(&self.users, "user.update", &change.tenant_id, &change.user_id).because(role_name(role)),
            },
            Action::CreateToken(token) => self.about_token("token.create", tenant_id, &token.id, &token.user_id),
            Action::RevokeToken(id) => {
                self.about_token("token.revoke", tenant_id, id, &self.tokens.require(id).ok()?.user_id)
            }
            Action::AddOperatorToken(_) => Happening::of_the_cloud("token.create").because("by gpucloudd admin-token"),
            Action::OrderGpu(ordered) => {
                let order = ordered.order.as_ref().filter(|order| order.goal() != Goal::Unspecified)?;
                let action = format!("gpu.{}", order.goal().as_str_name().to_lowercase());
                about(&self.hosts, &action, provider_of(&ordered.host_id), &ordered.host_id).because(&order.gpu_id)
            }
            Action::CreateJoinToken(token) => {
                happening("join-token.create", provider(&token.pool_id), &token.id, &token.id)
                    .because(token.role().as_str_name().to_lowercase())
            }
            Action::DeleteJoinToken(id) => happening("join-token.delete", issuer(id), id, id),
            Action::JoinHosts(join) => match &join.request.as_ref()?.hosts[..] {
                [one] => happening("host.join", issuer(&join.token_id), &one.id, &one.name),
                many => happening("host.join", issuer(&join.token_id), "", "").because(format!("{} hosts", many.len())),
            },
            Action::LoseHost(id) => host("unreachable", id),
            Action::CordonHost(cordon) if cordon.drain => host("drain", &cordon.id),
            Action::CordonHost(cordon) => host(if cordon.cordoned { "cordon" } else { "uncordon" }, &cordon.id),
            Action::RemoveHost(remove) => host("remove", &remove.id),
            Action::DeleteOrphan(delete) => host("delete-orphan", &delete.host_id).because(&delete.vm_id),
            Action::JoinController(join) => happening("controller.join", CLOUD, "", &join.controller.as_ref()?.name),
            Action::DismissController(id) => about(&self.controllers, "controller.remove", CLOUD, id),
            Action::RequestRotation(request) if !request.controller_id.is_empty() => {
                about(&self.controllers, "controller.remove", CLOUD, &request.controller_id)
            }
            Action::RequestRotation(_) => Happening::of_the_cloud("cloud.request-key-rotation"),
            Action::RotateKeys(rotate) => Happening::of_the_cloud("cloud.rotate-keys")
                .because(format!("revoked tokens: {}", rotate.token_ids.len())),
            Action::ConfirmRestore(_) => Happening::of_the_cloud("cloud.confirm-restore"),
            Action::Note(id) => about(&self.controllers, "controller.step-down", CLOUD, id),
            Action::Configure(_) => Happening::of_the_cloud("cloud.configure"),
            Action::Restore(_) if self.cloud.epoch > 0 => Happening::of_the_cloud("cloud.restore"),
            Action::CreatePool(new) => happening("pool.create", &new.tenant_id, &new.id, &new.name),
            Action::UpdatePool(update) => {
                update.pool.as_ref().map(|it| happening("pool.update", &it.tenant_id, &it.id, &it.name))?
            }
            Action::DeletePool(id) => about(&self.pools, "pool.delete", provider(id), id),
            Action::PutOffer(put) => {
                let new = put.offer.as_ref()?;
                let prices = format!("{}, spot from {}", money(new.price_micros), money(new.price_for(true)));
                offer(if put.old.is_some() { "update" } else { "create" }, new).because(prices)
            }
            Action::DeleteOffer(id) => offer("delete", self.offers.require(id).ok()?),
            Action::EndRental(end) if end.is_eviction => {
                let pool_id = &self.vms.require(&end.vm_id).ok()?.live_rental()?.pool_id;
                happening("rental.evict", provider(pool_id), &end.rental_id, &end.rental_id).because(&end.reason)
            }
            Action::Pay(payment) => {
                let action = format!("payment.{}", payment.kind().as_str_name().to_lowercase());
                about(&self.tenants, &action, &payment.tenant_id, &payment.tenant_id)
                    .because(money(payment.request.as_ref()?.amount_micros))
            }
            Action::SetBudget(set) => about(&self.tenants, "budget.set", &set.tenant_id, &set.tenant_id)
                .because(set.budget_micros.map_or("none".to_owned(), money)),
            Action::Exhaust(id) => about(&self.tenants, "tenant.run-out", id, id)
                .because(format!("of its {}", self.shortfall(id, self.now_ms)?.noun())),
            Action::Forfeit(id) => owned("delete", id)?.because("its grace period is over"),
            Action::CreateSession(create) => {
                let token = create.token.as_ref().filter(|token| token.kind() == TokenKind::Session)?;
                self.about_token("token.sign-in", tenant_id, &token.id, &token.user_id)
            }
            Action::CreateWebhook(new) => {
                happening("webhook.create", &new.tenant_id, &new.id, &new.name).because(&new.origin)
            }
            Action::DeleteWebhook(id) => about(&self.webhooks, "webhook.delete", tenant_id, id),
            Action::Witness(happening) => happening.clone(),
            Action::Found(_)
            | Action::Restore(_)
            | Action::UpdateHost(_)
            | Action::ReportVms(_)
            | Action::ReportStorage(_)
            | Action::RefuseVm(_)
            | Action::StartVms(_)
            | Action::ExpireVm(_)
            | Action::ForgetCluster(_)
            | Action::ReleaseClaims(_)
            | Action::ReleaseNode(_)
            | Action::UpdateController(_)
            | Action::ForgetController(_)
            | Action::RaiseProtocol(_)
            | Action::EndRental(_)
            | Action::Tick(_)
            | Action::Forewarn(_)
            | Action::NoteDelivery(_)
            | Action::AnnounceDeletion(_)
            | Action::ReplaceSecret(_)
            | Action::Refuse(_) => return None,
        })
    }

    /// It is filed under a tenant of the token's user: an operator need not name that tenant, and the one that the call
    /// acted in must not hear of a stranger.
    fn about_token(&self, action: &str, tenant_id: &str, id: &str, user_id: &str) -> Happening {
        let Ok(user) = self.users.require(user_id) else { return happening(action, CLOUD, id, id) };
        let own = user.tenant_ids.iter().find(|own| *own == tenant_id).or(user.tenant_ids.first());
        happening(action, own.map_or(CLOUD, String::as_str), id, id).because(format!("of {}", user.name))
    }
}
