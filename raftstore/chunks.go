package raftstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// The puts of a large ingest stay out of the log: each store stages them as a chunk, which the entry
// names (I6). A leader stages the chunk before it proposes the entry, and a follower fetches and stages it
// before it appends the entry. So a committed entry's chunk is durable on a quorum, as the entry is.
//
// A store that cannot write the file logs the entry with its puts instead. The journal has room set aside
// for the writes in flight, and without that a full disk would hold up the deletes behind the entry (K2).

const (
	// minChunkBytes is about where the syncs of a file cost less than writing the puts to the log.
	minChunkBytes = 64 << 10
	// maxFetches is how many chunks a store fetches at once for its appends.
	maxFetches   = 8
	fetchTimeout = 5 * time.Second
	// maxHeldAppends leaves room for the empty appends, which raft does not count as in flight.
	maxHeldAppends = 4 * maxInflightMessages
)

// NeedsChunk reports whether c is an ingest that Stage would stage. An entry takes one of those.
func NeedsChunk(c *wire.Command) bool { return len(c.GetIngest().GetPuts()) >= minChunkBytes }

// Stage makes the puts of a command that NeedsChunk durable, and names the chunk in the command.
// The caller proposes the command, and then calls unpin. A chunk that is never proposed is purged.
func (r *Replica) Stage(c *wire.Command) (unpin func()) {
	ingest := c.GetIngest()
	chunk := storage.NewChunk(ingest.Puts)
	unpin, err := r.store.disk.Chunks().Stage(chunk, ingest.Puts)
	if ingest.Chunk = chunk.Name(); err != nil {
		r.log.Debug("imported keys go into the log", "error", err)
		ingest.Chunk, unpin = nil, func() {}
	}
	return unpin
}

// withoutChunk returns the form in which an entry is logged: with no puts in its first staged ingest.
func withoutChunk(entry *wire.Entry) (*wire.Entry, storage.Chunk) {
	i := slices.IndexFunc(entry.Commands, isStaged)
	if i < 0 {
		return entry, storage.Chunk{}
	}
	c, commands := entry.Commands[i], slices.Clone(entry.Commands)
	commands[i] = &wire.Command{AccessEpoch: c.AccessEpoch, Op: &wire.Command_Ingest{Ingest: &wire.Ingest{}}}
	logged := &wire.Entry{Commands: commands, LeaderTime: entry.LeaderTime, Stamp: entry.Stamp, Control: entry.Control}
	return logged, storage.ParseChunk(c.GetIngest().Chunk)
}

// restorePuts undoes withoutChunk.
func restorePuts(entry *wire.Entry, puts []byte) {
	entry.Commands[slices.IndexFunc(entry.Commands, lacksPuts)].GetIngest().Puts = puts
}

func isStaged(c *wire.Command) bool { return len(c.GetIngest().GetChunk()) > 0 }

func lacksPuts(c *wire.Command) bool { return c.GetIngest() != nil && len(c.GetIngest().Puts) == 0 }

// inline returns an entry that applies as raw does, and holds the puts of its chunk itself.
func inline(raw *pb.Entry, puts []byte) (*pb.Entry, error) {
	e, err := decodeEntry(raw, new(proposals))
	if err != nil {
		return nil, err
	}
	restorePuts(e.commands, puts)
	data, err := encodeEntry(kindCommands, 0, storage.Chunk{}, e.commands) // Its proposer has its own copy.
	return &pb.Entry{Term: raw.Term, Index: raw.Index, Type: raw.Type, Data: data}, err
}

// proposeWithChunk is propose for an entry that has a chunk.
func (g *group) proposeWithChunk(p *proposal, data []byte) error {
	unpin := g.store.disk.Chunks().Pin(p.chunk)
	if unpin == nil { // Whoever staged it has given up.
		return ErrBusy
	}
	defer unpin()
	defer g.handleReady() // That hands the entry to storage, which then keeps the chunk.
	return g.propose(p, data)
}

// heldAppends is a follower's appends that wait for their chunks or behind one that does, in order of arrival.
// Raft sends again what is dropped. Only the scheduler uses it.
type heldAppends struct {
	group *group
	queue []*heldAppend
	// The first started appends of the queue have begun their fetches, and will take startedCost of disk.
	started     int
	startedCost int64
}

type heldAppend struct {
	*pb.Message
	from wire.StoreID
	cost int64
	// fetching counts its chunks that are not staged yet.
	fetching int
	// release ends its fetches, and unpins its chunks. It is nil until they start.
	release context.CancelFunc
}

// receive passes an append to raft once the chunks of its entries are durable here.
func (h *heldAppends) receive(from wire.StoreID, m *pb.Message) {
	g := h.group
	if len(h.queue) > 0 && m.GetTerm() > h.queue[0].GetTerm() {
		h.drop(len(h.queue)) // The former leader may never answer.
	}
	if len(h.queue) == 0 && !slices.ContainsFunc(m.Entries, hasChunk) || m.GetTerm() < g.term() {
		g.step(m)
		return
	}
	if len(h.queue) >= maxHeldAppends || len(h.queue) > 0 && m.GetTerm() < h.queue[0].GetTerm() {
		return
	}
	h.queue = append(h.queue, &heldAppend{Message: m, from: from, cost: diskCost(m.Entries)})
	h.deliver()
}

// startFetches starts the next appends, as far as the disk has room for them all (K2). Raft does not count
// chunks as in flight, so it may send far more at once than the group could check on arrival.
func (h *heldAppends) startFetches() {
	g := h.group
	for h.started < len(h.queue) {
		held := h.queue[h.started]
		if h.started > 0 && h.startedCost+held.cost > min(storage.LogCost*maxInflightBytes, g.store.disk.Allowance()) {
			return
		}
		if h.started == 0 && !g.accepts(held.Message) {
			h.drop(len(h.queue))
			return
		}
		h.started, h.startedCost = h.started+1, h.startedCost+held.cost
		h.fetch(held)
	}
}

func (h *heldAppends) fetch(held *heldAppend) {
	g := h.group
	ctx, release := context.WithCancel(g.store.ctx)
	held.release = release
	for i, e := range held.Entries {
		// Raft ignores the entries that it knows to be committed.
		if hasChunk(e) && e.GetIndex() > g.node.BasicStatus().GetCommit() {
			held.fetching++
			g.store.tasks.Go(func() {
				staged, err := g.replica.stageForAppend(ctx, held.from, e)
				g.post(func() {
					held.Entries[i] = staged
					h.fetched(held, err)
				})
			})
		}
	}
}

func hasChunk(e *pb.Entry) bool {
	chunk, _ := storage.ChunkOf(e)
	return chunk.Exists()
}

func (h *heldAppends) fetched(held *heldAppend, err error) {
	switch {
	case !slices.Contains(h.queue, held):
	case err != nil:
		h.group.replica.log.Debug("cannot fetch a chunk, so its entry is not appended yet", "error", err)
		h.drop(len(h.queue))
	default:
		held.fetching--
		h.deliver()
	}
}

func (h *heldAppends) deliver() {
	for h.startFetches(); h.started > 0 && h.queue[0].fetching == 0; h.startFetches() {
		h.group.step(h.queue[0].Message)
		h.group.handleReady() // That hands the entries to storage, which then keeps their chunks.
		h.drop(1)
	}
}

// drop removes the n oldest appends.
func (h *heldAppends) drop(n int) {
	for _, held := range h.queue[:min(n, h.started)] {
		held.release()
		h.started, h.startedCost = h.started-1, h.startedCost-held.cost
	}
	h.queue = slices.Delete(h.queue, 0, n)
}

// stageForAppend gets an entry's chunk from the leader unless the store has it, and pins it until ctx ends. It returns the entry to append.
func (r *Replica) stageForAppend(ctx context.Context, leader wire.StoreID, e *pb.Entry) (*pb.Entry, error) {
	s := r.store
	select {
	case s.fetches <- struct{}{}:
		defer func() { <-s.fetches }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	chunk, _ := storage.ChunkOf(e)
	unpin := s.disk.Chunks().Pin(chunk)
	if unpin == nil {
		answer, err := r.askForChunk(ctx, leader, chunk, e.GetIndex())
		if err != nil {
			return nil, err
		} else if answer.Lost { // Waiting would stop the range for ever. The applier turns to the other replicas.
			return e, nil
		}
		if unpin, err = s.disk.Chunks().Stage(chunk, answer.Data); errors.Is(err, storage.ErrNoChunk) {
			return nil, err
		} else if err != nil {
			r.log.Debug("imported keys go into the log", "error", err)
			return inline(e, answer.Data)
		}
	}
	context.AfterFunc(ctx, unpin)
	return e, nil
}

func (r *Replica) askForChunk(ctx context.Context, from wire.StoreID, chunk storage.Chunk, index uint64) (*wire.ChunkResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	return r.store.peers.FetchChunk(ctx, from, &wire.ChunkRequest{Name: chunk.Name(), RangeId: uint64(r.RangeID()), Index: index})
}

// ServeChunk answers another store's Peers.FetchChunk.
func (s *Store) ServeChunk(req *wire.ChunkRequest) (*wire.ChunkResponse, error) {
	chunk := storage.ParseChunk(req.Name)
	data, err := s.disk.Chunks().Read(chunk)
	if !errors.Is(err, storage.ErrNoChunk) {
		return &wire.ChunkResponse{Data: data}, err
	}
	// A leader applies its proposal from memory. If followers appended it without the chunk, it would acknowledge keys that no other store has.
	if r := s.Replica(wire.RangeID(req.RangeId)); r != nil {
		if puts := r.proposals.putsOf(chunk); puts != nil {
			return &wire.ChunkResponse{Data: puts}, nil
		}
	}
	answer := &wire.ChunkResponse{}
	if stored := s.disk.Replica(wire.RangeID(req.RangeId)); stored != nil && stored.View() != nil {
		answer.Applied = stored.View().State().AppliedIndex >= req.Index && stored.QuarantineCause() == ""
		// The log is read second. Otherwise a chunk that has just been purged would look lost.
		if entries, _ := stored.Entries(req.Index, req.Index+1, 0); len(entries) > 0 {
			logged, _ := storage.ChunkOf(entries[0])
			answer.Lost = logged == chunk
		}
	}
	return answer, nil
}

// putsOf returns the data of a pending proposal's chunk, or nil.
func (ps *proposals) putsOf(chunk storage.Chunk) wire.Puts {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	for _, p := range ps.pending {
		if p.chunk.Exists() && p.chunk == chunk {
			return p.commands.Commands[slices.IndexFunc(p.commands.Commands, isStaged)].GetIngest().Puts
		}
	}
	return nil
}

// RestoreChunk makes the chunk of a committed entry readable again, from another replica if need be. If
// none has the chunk but one has applied the entry, it quarantines this one, so that the state is
// pulled, and returns storage.ErrQuarantined. Any other error changes nothing.
func (r *Replica) RestoreChunk(ctx context.Context, chunk storage.Chunk, index uint64) error {
	_, pullable, err := r.findChunk(ctx, chunk, index)
	if !pullable || !errors.Is(err, storage.ErrNoChunk) {
		return err
	}
	reason := fmt.Sprintf("it lacks the imported keys of entry %d, which other replicas have applied", index)
	r.log.Warn("the replica needs repair", "reason", reason)
	return cmp.Or(r.stored.Quarantine(reason), storage.ErrQuarantined)
}

// findChunk reads a chunk here or on another replica. pullable says that one of those has applied the entry.
func (r *Replica) findChunk(ctx context.Context, chunk storage.Chunk, index uint64) (data []byte, pullable bool, err error) {
	chunks := r.store.disk.Chunks()
	if data, err = chunks.Read(chunk); !errors.Is(err, storage.ErrNoChunk) {
		return data, false, err
	}
	// The leader may have joined since this replica's descriptor.
	stores := []wire.StoreID{r.Leadership().Leader}
	for _, other := range r.stored.View().State().Desc.Replicas {
		if other.Store() != stores[0] {
			stores = append(stores, other.Store())
		}
	}
	for _, store := range stores {
		if store == 0 || store == r.store.id {
			continue
		}
		answer, _ := r.askForChunk(ctx, store, chunk, index) // One that does not answer is asked again later.
		if pullable = pullable || answer.GetApplied(); len(answer.GetData()) == 0 {
			continue
		}
		// It is stored first, since a replay needs it too. The log keeps it from then on.
		unpin, stageErr := chunks.Stage(chunk, answer.Data)
		if stageErr == nil {
			unpin()
			return answer.Data, false, nil
		} else if !errors.Is(stageErr, storage.ErrNoChunk) {
			return nil, false, stageErr
		}
	}
	return nil, pullable, cmp.Or(ctx.Err(), err)
}

// loadChunk puts back what withoutChunk left out of an entry. It never lets the entry apply without its
// chunk, unless an operator has accepted the loss: it suspends the replica, and repair calls RestoreChunk.
func (a *applier) loadChunk(ctx context.Context, batch *storage.Batch, e *logEntry) error {
	r := a.replica
	if !slices.ContainsFunc(e.commands.GetCommands(), lacksPuts) { // The proposer still has them.
		return nil
	}
	data, _, err := r.findChunk(ctx, e.chunk, e.GetIndex())
	switch {
	case !errors.Is(err, storage.ErrNoChunk):
		restorePuts(e.commands, data)
		return err
	case batch.AcceptsLoss():
		r.log.Warn("an entry is applied without its imported keys, which no replica has", "index", e.GetIndex())
		return r.store.disk.Chunks().SetAside(e.chunk)
	}
	return r.stored.SuspendForChunk(e.chunk, e.GetIndex())
}
