package kubernetes

import (
	"context"
	"sync"
	"testing"

	"github.com/go-logr/logr"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3"
	suite "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/apiserver/pkg/util/feature"
	gatetesting "k8s.io/component-base/featuregate/testing"
	"k8s.io/klog/v2"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

func TestMain(m *testing.M) {
	klog.SetLogger(logr.Discard())
	m.Run()
}

func TestWhole(t *testing.T) { runSuite(t) }

func TestSplit(t *testing.T) {
	runSuite(t, "/pods/first/", "/pods/ns-2/foo-000004", "/pods/second/foo", "/pods/test-ns/foo", "compact_rev_key")
}

// gateLock lets a test that changes the process's feature gates run alone.
var gateLock sync.RWMutex

func runSuite(t *testing.T, boundaries ...string) {
	t.Parallel()
	shared := startCluster(t, boundaries)
	for _, test := range tests {
		if test.consecutive && len(boundaries) > 0 {
			continue
		}
		t.Run(test.name, func(t *testing.T) {
			c, lock := shared, gateLock.RLocker()
			if test.noHistory {
				c = startCluster(t, boundaries)
			}
			if test.gates != nil {
				lock = &gateLock
			}
			lock.Lock()
			t.Cleanup(lock.Unlock)
			if test.gates != nil {
				gatetesting.SetFeatureGatesDuringTest(t, feature.DefaultFeatureGate, test.gates)
			}
			test.run(t, newStore(t, c))
		})
	}
}

func startCluster(t *testing.T, boundaries []string) *cluster.Cluster {
	c := cluster.Start(t, cluster.Options{
		Config:    map[string]any{"watch.progress_interval": "500ms"},
		EtcdFlags: []string{"--watch-progress-notify-interval=500ms"},
	})
	c.Split(boundaries...)
	return c
}

type test struct {
	name        string
	gates       gatetesting.FeatureOverrides // also those that the test sets by itself
	noHistory   bool                         // watches from revision 1
	consecutive bool                         // counts on revisions without gaps
	run         func(*testing.T, *store)
}

var (
	watchList      = gatetesting.FeatureOverrides{features.WatchList: true}
	paged          = gatetesting.FeatureOverrides{features.EtcdRangeStream: false}
	unsafeDelete   = gatetesting.FeatureOverrides{features.AllowUnsafeMalformedObjectDeletion: true}
	noUnsafeDelete = gatetesting.FeatureOverrides{features.AllowUnsafeMalformedObjectDeletion: false}
	// The compactor's own read would be counted among a listing's calls.
	noCompactionWatch = gatetesting.FeatureOverrides{features.ListFromCacheSnapshot: false}
)

func plain(run func(context.Context, *testing.T, storage.Interface)) func(*testing.T, *store) {
	return func(t *testing.T, s *store) { run(t.Context(), t, s) }
}

func transforming(run func(context.Context, *testing.T, suite.InterfaceWithPrefixTransformer)) func(*testing.T, *store) {
	return func(t *testing.T, s *store) { run(t.Context(), t, s) }
}

func counting(run func(context.Context, *testing.T, storage.Interface, suite.CallsValidation)) func(*testing.T, *store) {
	return func(t *testing.T, s *store) { run(t.Context(), t, s, s.checkCalls) }
}

var tests = []test{
	{name: "CreateWithTTL", run: plain(suite.RunTestCreateWithTTL)},
	{name: "CreateWithKeyExist", run: plain(suite.RunTestCreateWithKeyExist)},
	{name: "Get", run: plain(suite.RunTestGet)},
	{name: "UnconditionalDelete", run: plain(suite.RunTestUnconditionalDelete)},
	{name: "ConditionalDelete", run: plain(suite.RunTestConditionalDelete)},
	{name: "DeleteWithSuggestion", run: plain(suite.RunTestDeleteWithSuggestion)},
	{name: "DeleteWithSuggestionAndConflict", run: plain(suite.RunTestDeleteWithSuggestionAndConflict)},
	{name: "DeleteWithConflict", run: plain(suite.RunTestDeleteWithConflict)},
	{name: "DeleteWithSuggestionOfDeletedObject", run: plain(suite.RunTestDeleteWithSuggestionOfDeletedObject)},
	{name: "ValidateDeletionWithSuggestion", run: plain(suite.RunTestValidateDeletionWithSuggestion)},
	{name: "ValidateDeletionWithOnlySuggestionValid", run: plain(suite.RunTestValidateDeletionWithOnlySuggestionValid)},
	{name: "PreconditionalDeleteWithSuggestion", run: plain(suite.RunTestPreconditionalDeleteWithSuggestion)},
	{name: "PreconditionalDeleteWithOnlySuggestionPass", run: plain(suite.RunTestPreconditionalDeleteWithOnlySuggestionPass)},
	{name: "GetListRecursivePrefix", run: plain(suite.RunTestGetListRecursivePrefix)},
	{name: "GuaranteedUpdateWithTTL", run: plain(suite.RunTestGuaranteedUpdateWithTTL)},
	{name: "GuaranteedUpdateWithConflict", run: plain(suite.RunTestGuaranteedUpdateWithConflict)},
	{name: "GuaranteedUpdateWithSuggestionAndConflict", run: plain(suite.RunTestGuaranteedUpdateWithSuggestionAndConflict)},
	{name: "ListPaging", run: plain(suite.RunTestListPaging)},
	{name: "NamespaceScopedList", run: plain(suite.RunTestNamespaceScopedList)},
	{name: "KeySchema", run: plain(suite.RunTestKeySchema)},
	{name: "Watch", run: plain(suite.RunTestWatch)},
	{name: "DeleteTriggerWatch", run: plain(suite.RunTestDeleteTriggerWatch)},
	{name: "WatchFromNonZero", run: plain(suite.RunTestWatchFromNonZero)},
	{name: "DelayedWatchDelivery", run: plain(suite.RunTestDelayedWatchDelivery)},
	{name: "WatchContextCancel", run: plain(suite.RunTestWatchContextCancel)},
	{name: "WatcherTimeout", run: plain(suite.RunTestWatcherTimeout)},
	{name: "WatchDeleteEventObjectHaveLatestRV", run: plain(suite.RunTestWatchDeleteEventObjectHaveLatestRV)},
	{name: "WatchInitializationSignal", run: plain(suite.RunTestWatchInitializationSignal)},
	{name: "ClusterScopedWatch", run: plain(suite.RunTestClusterScopedWatch)},
	{name: "NamespaceScopedWatch", run: plain(suite.RunTestNamespaceScopedWatch)},
	{name: "SendInitialEventsBackwardCompatibility", run: plain(suite.RunSendInitialEventsBackwardCompatibility)},
	{name: "WatchSemantics", gates: watchList, noHistory: true, run: plain(suite.RunWatchSemantics)},
	{name: "WatchSemanticInitialEventsExtended", gates: watchList, run: plain(suite.RunWatchSemanticInitialEventsExtended)},
	{name: "WatchListMatchSingle", gates: watchList, run: plain(suite.RunWatchListMatchSingle)},
	{name: "WatchSemanticsInPages", gates: paged, noHistory: true, run: plain(suite.RunWatchSemantics)},

	{name: "ListResourceVersionMatch", run: transforming(suite.RunTestListResourceVersionMatch)},
	{name: "GuaranteedUpdateChecksStoredData", run: transforming(suite.RunTestGuaranteedUpdateChecksStoredData)},
	{name: "TransformationFailure", run: transforming(suite.RunTestTransformationFailure)},
	{name: "WatchError", run: transforming(suite.RunTestWatchError)},
	{name: "WatchErrorIsBlockingFurtherEvents", run: transforming(suite.RunWatchErrorIsBlockingFurtherEvents)},

	{name: "ListContinuation", gates: noCompactionWatch, run: counting(suite.RunTestListContinuation)},
	{name: "ListPaginationRareObject", gates: noCompactionWatch, run: counting(suite.RunTestListPaginationRareObject)},
	{name: "ListContinuationWithFilter", gates: noCompactionWatch, run: counting(suite.RunTestListContinuationWithFilter)},

	{name: "Create", run: func(t *testing.T, s *store) {
		suite.RunTestCreate(t.Context(), t, s, s.checkStored)
	}},
	{name: "GuaranteedUpdate", run: func(t *testing.T, s *store) {
		suite.RunTestGuaranteedUpdate(t.Context(), t, s, s.checkStored)
	}},
	{name: "GetListNonRecursive", run: func(t *testing.T, s *store) {
		suite.RunTestGetListNonRecursive(t.Context(), t, s.raiseRevision, s)
	}},
	{name: "List", consecutive: true, run: func(t *testing.T, s *store) {
		suite.RunTestList(t.Context(), t, s, s.compact, false, s.lists)
	}},
	{name: "ListInPages", consecutive: true, gates: paged, run: func(t *testing.T, s *store) {
		suite.RunTestList(t.Context(), t, s, s.compact, false, s.lists)
	}},
	{name: "ConsistentList", consecutive: true, run: func(t *testing.T, s *store) {
		suite.RunTestConsistentList(t.Context(), t, s, s.raiseRevision, false, true, false)
	}},
	{name: "ListInconsistentContinuation", run: func(t *testing.T, s *store) {
		suite.RunTestListInconsistentContinuation(t.Context(), t, s, s.compact)
	}},
	{name: "CompactRevision", run: func(t *testing.T, s *store) {
		suite.RunTestCompactRevision(t.Context(), t, s, s.raiseRevision, s.compact)
	}},
	{name: "WatchFromZero", run: func(t *testing.T, s *store) {
		suite.RunTestWatchFromZero(t.Context(), t, s, s.compact)
	}},
	{name: "Stats", run: func(t *testing.T, s *store) {
		must.Succeed(t, s.EnableResourceSizeEstimation(s.podKeys))
		suite.RunTestStats(t.Context(), t, s, s.codec, s.transformer, true)
	}},
	{name: "ProgressNotify", run: func(t *testing.T, s *store) {
		suite.RunOptionalTestProgressNotify(t.Context(), t, s, s.raiseRevision)
	}},
	{name: "WatchDispatchBookmarkEvents", run: func(t *testing.T, s *store) {
		suite.RunTestWatchDispatchBookmarkEvents(t.Context(), t, s.cached(t), true)
	}},
	{name: "OptionalWatchBookmarksWithCorrectResourceVersion", run: func(t *testing.T, s *store) {
		suite.RunTestOptionalWatchBookmarksWithCorrectResourceVersion(t.Context(), t, s.cached(t))
	}},
	{name: "DeleteWithConflictAndMissingExpectedTransformOrDecodeError", gates: unsafeDelete, run: func(t *testing.T, s *store) {
		suite.RunTestDeleteWithConflictAndMissingExpectedTransformOrDecodeError(t.Context(), t, s, s.codec.broken.Store)
	}},
	{name: "DeleteExpectedDecodeError", gates: unsafeDelete, run: func(t *testing.T, s *store) {
		suite.RunTestDeleteExpectedTransformOrDecodeError(t.Context(), t, s, s.codec.broken.Store)
	}},
	{name: "DeleteExpectedTransformError", gates: unsafeDelete, run: func(t *testing.T, s *store) {
		suite.RunTestDeleteExpectedTransformOrDecodeError(t.Context(), t, s, s.breakTransformer)
	}},
	{name: "DeleteWithSuggestionAndMissingExpectedTransformOrDecodeError", gates: unsafeDelete, run: func(t *testing.T, s *store) {
		suite.RunTestDeleteWithSuggestionAndMissingExpectedTransformOrDecodeError(t.Context(), t, s)
	}},
	{name: "GetListWithErrorAggregation", gates: unsafeDelete, run: func(t *testing.T, s *store) {
		s.Interface = etcd3.NewStoreWithUnsafeCorruptObjectDeletion(s.Interface, pods)
		suite.RunTestGetListWithErrorAggregation(t.Context(), t, s, errCorrupt)
	}},
	{name: "GetListWithoutErrorAggregation", gates: noUnsafeDelete, run: func(t *testing.T, s *store) {
		suite.RunTestGetListWithoutErrorAggregation(t.Context(), t, s, errCorrupt)
	}},
	{name: "WatchWithUnsafeDelete", gates: unsafeDelete, run: func(t *testing.T, s *store) {
		suite.RunTestWatchWithUnsafeDelete(t.Context(), t, s, errCorrupt)
	}},
}
