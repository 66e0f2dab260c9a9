/* Every number that Rust takes from Open MPI's headers. probe.c turns the rows into the constants
 * of src/ompi/layout.rs; host.c folds them into a stamp that ties a shim to its library. */
#ifndef FERRULE_LAYOUT_H
#define FERRULE_LAYOUT_H

#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "ompi/mca/coll/base/coll_base_util.h"
#include "ompi/mca/mtl/mtl.h"
#include "ompi/mca/pml/base/pml_base_request.h"
#include "ompi/mca/pml/pml.h"
#include "ompi/message/message.h"
#include "ompi/request/request.h"
#include "ompi/win/win.h"
#include "opal/datatype/opal_convertor.h"
#include "opal/datatype/opal_datatype_internal.h"
#include "opal/mca/btl/btl.h"

#if OMPI_MAJOR_VERSION == 4 && OMPI_MINOR_VERSION == 1
#define SERIES_ROWS(ROW)                                                                           \
    ROW(CONVERTOR_ON_DEVICE, CONVERTOR_CUDA | CONVERTOR_CUDA_UNIFIED)                              \
    ROW(MTL_EXTENDED_IDS, 0) ROW(PML_EXTENDED_IDS, 0)                                              \
    ROW(BTL_FLAG_REMOTE_COMPLETION, 0)                                                             \
    ROW(BTL_DEVICE_FIELDS, 2 * OPAL_CUDA_GDR_SUPPORT + OPAL_CUDA_SUPPORT)                          \
    MODULE(ROW, ft_event)
#elif (OMPI_MAJOR_VERSION == 5 || OMPI_MAJOR_VERSION == 6) && OMPI_MINOR_VERSION == 0
#define SERIES_ROWS(ROW)                                                                           \
    ROW(CONVERTOR_ON_DEVICE, CONVERTOR_ACCELERATOR | CONVERTOR_ACCELERATOR_UNIFIED)                \
    ROW(MTL_EXTENDED_IDS, MCA_MTL_BASE_FLAG_SUPPORTS_EXT_CID)                                      \
    ROW(PML_EXTENDED_IDS, MCA_PML_BASE_FLAG_SUPPORTS_EXT_CID)                                      \
    ROW(BTL_FLAG_REMOTE_COMPLETION, MCA_BTL_FLAGS_RDMA_REMOTE_COMPLETION)                          \
    ROW(BTL_DEVICE_FIELDS, 2 * OPAL_CUDA_GDR_SUPPORT + 1)                                          \
    ROW(RECEIVED_SIZE, sizeof(mca_btl_base_receive_descriptor_t))                                  \
    RECEIVED(ROW, endpoint) RECEIVED(ROW, des_segments) RECEIVED(ROW, des_segment_count)           \
    RECEIVED(ROW, tag) RECEIVED(ROW, cbdata)
#else
#error "Ferrule is for Open MPI 4.1, 5.0 and 6.0"
#endif

#define MODULE(ROW, field) ROW(module_##field, offsetof(mca_btl_base_module_t, btl_##field))
#define DESCRIPTOR(ROW, field) ROW(descriptor_##field, offsetof(mca_btl_base_descriptor_t, field))
#define RECEIVED(ROW, field)                                                                       \
    ROW(received_##field, offsetof(mca_btl_base_receive_descriptor_t, field))
#define SEGMENT(ROW, field) ROW(segment_##field, offsetof(mca_btl_base_segment_t, field))
#define TRIGGER(ROW, field) ROW(trigger_##field, offsetof(mca_btl_active_message_callback_t, field))
#define CONVERTOR(ROW, field) ROW(convertor_##field, offsetof(opal_convertor_t, field))

#define CONVERTOR_ROWS(ROW)                                                                        \
    CONVERTOR(ROW, flags) CONVERTOR(ROW, local_size) CONVERTOR(ROW, pDesc)                         \
    CONVERTOR(ROW, pBaseBuf) CONVERTOR(ROW, bConverted) CONVERTOR(ROW, count)                      \
    CONVERTOR(ROW, fAdvance) ROW(CONVERTOR_IS_COMPLETE, CONVERTOR_COMPLETED)                       \
    ROW(pml_request_convertor, offsetof(mca_pml_base_request_t, req_convertor))                    \
    ROW(datatype_true_lb, offsetof(opal_datatype_t, true_lb))                                      \
    ROW(CONVERTOR_IS_HOMOGENEOUS, CONVERTOR_HOMOGENEOUS)                                           \
    ROW(CONVERTOR_IS_SEND, CONVERTOR_SEND)                                                         \
    ROW(DATATYPE_NO_GAPS, OPAL_DATATYPE_FLAG_NO_GAPS)                                              \
    ROW(DATATYPE_CONTIGUOUS, OPAL_DATATYPE_FLAG_CONTIGUOUS)

#define DATATYPE(ROW, field) ROW(datatype_##field, offsetof(opal_datatype_t, field))
#define ELEMENT(ROW, field) ROW(element_##field, offsetof(ddt_elem_desc_t, field))
#define DATATYPE_ROWS(ROW)                                                                         \
    DATATYPE(ROW, true_ub) DATATYPE(ROW, lb) DATATYPE(ROW, ub)                                     \
    ROW(datatype_elements, offsetof(opal_datatype_t, desc.desc))                                   \
    ROW(datatype_elements_used, offsetof(opal_datatype_t, desc.used))                              \
    ROW(ELEMENTS_USED_SIZE, sizeof(opal_datatype_count_t))                                         \
    ROW(ELEMENT_COUNT_SIZE, sizeof(((ddt_elem_desc_t *)0)->count))                                 \
    ROW(ELEMENT_BLOCKLEN_SIZE, sizeof(((ddt_elem_desc_t *)0)->blocklen))                           \
    ROW(LOOP_COUNT_SIZE, sizeof(((ddt_loop_desc_t *)0)->loops))                                    \
    ROW(ELEMENT_SIZE, sizeof(dt_elem_desc_t)) ROW(ELEMENT_LOOP, OPAL_DATATYPE_LOOP)                \
    ROW(ELEMENT_END_LOOP, OPAL_DATATYPE_END_LOOP)                                                  \
    ROW(element_kind, offsetof(ddt_elem_desc_t, common.type))                                      \
    ROW(loop_count, offsetof(ddt_loop_desc_t, loops))                                              \
    ROW(loop_extent, offsetof(ddt_loop_desc_t, extent))                                            \
    ROW(object_class, offsetof(opal_object_t, obj_class)) ROW(CLASS_SIZE, sizeof(opal_class_t))    \
    ROW(class_destructors, offsetof(opal_class_t, cls_destruct_array))                             \
    ELEMENT(ROW, blocklen) ELEMENT(ROW, count) ELEMENT(ROW, extent) ELEMENT(ROW, disp)

#define BTL_ROWS(ROW)                                                                              \
    ROW(MODULE_SIZE, sizeof(mca_btl_base_module_t))                                                \
    MODULE(ROW, component) MODULE(ROW, eager_limit) MODULE(ROW, rndv_eager_limit)                  \
    MODULE(ROW, max_send_size) MODULE(ROW, rdma_pipeline_send_length)                              \
    MODULE(ROW, rdma_pipeline_frag_size) MODULE(ROW, min_rdma_pipeline_size)                       \
    MODULE(ROW, exclusivity) MODULE(ROW, latency) MODULE(ROW, bandwidth) MODULE(ROW, flags)        \
    MODULE(ROW, atomic_flags) MODULE(ROW, registration_handle_size) MODULE(ROW, get_limit)         \
    MODULE(ROW, get_alignment) MODULE(ROW, put_limit) MODULE(ROW, put_alignment)                   \
    MODULE(ROW, get_local_registration_threshold) MODULE(ROW, put_local_registration_threshold)    \
    MODULE(ROW, add_procs) MODULE(ROW, del_procs) MODULE(ROW, register) MODULE(ROW, finalize)      \
    MODULE(ROW, alloc) MODULE(ROW, free) MODULE(ROW, prepare_src) MODULE(ROW, send)                \
    MODULE(ROW, sendi) MODULE(ROW, put) MODULE(ROW, get) MODULE(ROW, dump) MODULE(ROW, atomic_op)  \
    MODULE(ROW, atomic_fop) MODULE(ROW, atomic_cswap) MODULE(ROW, register_mem)                    \
    MODULE(ROW, deregister_mem) MODULE(ROW, mpool) MODULE(ROW, register_error) MODULE(ROW, flush)  \
    ROW(DESCRIPTOR_SIZE, sizeof(mca_btl_base_descriptor_t))                                        \
    ROW(LIST_ITEM_SIZE, sizeof(opal_free_list_item_t))                                             \
    DESCRIPTOR(ROW, des_segments) DESCRIPTOR(ROW, des_segment_count) DESCRIPTOR(ROW, des_cbfunc)   \
    DESCRIPTOR(ROW, des_cbdata) DESCRIPTOR(ROW, des_context) DESCRIPTOR(ROW, des_flags)            \
    DESCRIPTOR(ROW, order)                                                                         \
    ROW(SEGMENT_SIZE, sizeof(mca_btl_base_segment_t)) SEGMENT(ROW, seg_addr) SEGMENT(ROW, seg_len) \
    ROW(TRIGGER_SIZE, sizeof(mca_btl_active_message_callback_t))                                   \
    TRIGGER(ROW, cbfunc) TRIGGER(ROW, cbdata) ROW(TRIGGERS, MCA_BTL_TAG_MAX)                       \
    ROW(BTL_FLAG_SEND, MCA_BTL_FLAGS_SEND) ROW(BTL_FLAG_PUT, MCA_BTL_FLAGS_PUT)                    \
    ROW(BTL_FLAG_GET, MCA_BTL_FLAGS_GET) ROW(BTL_FLAG_INPLACE, MCA_BTL_FLAGS_SEND_INPLACE)         \
    ROW(BTL_FLAG_FETCHING, MCA_BTL_FLAGS_ATOMIC_FOPS)                                              \
    ROW(TAG_PML, MCA_BTL_TAG_PML)                                                                  \
    ROW(DESCRIPTOR_PRIORITY, MCA_BTL_DES_FLAGS_PRIORITY)                                           \
    ROW(DESCRIPTOR_OWNED, MCA_BTL_DES_FLAGS_BTL_OWNERSHIP)                                         \
    ROW(BTL_ERROR_FATAL, MCA_BTL_ERROR_FLAGS_FATAL) ROW(NO_ORDER, MCA_BTL_NO_ORDER)                \
    ROW(LOCAL_WRITE, MCA_BTL_REG_FLAG_LOCAL_WRITE) ROW(REMOTE_READ, MCA_BTL_REG_FLAG_REMOTE_READ)  \
    ROW(REMOTE_WRITE, MCA_BTL_REG_FLAG_REMOTE_WRITE)                                               \
    ROW(REMOTE_ATOMIC, MCA_BTL_REG_FLAG_REMOTE_ATOMIC)

#define ATOMIC(ROW, op) ROW(ATOMIC_##op, MCA_BTL_ATOMIC_##op)
#define ATOMIC_ROWS(ROW)                                                                           \
    ATOMIC(ROW, ADD) ATOMIC(ROW, AND) ATOMIC(ROW, OR) ATOMIC(ROW, XOR) ATOMIC(ROW, SWAP)           \
    ATOMIC(ROW, SUPPORTS_ADD) ATOMIC(ROW, SUPPORTS_AND) ATOMIC(ROW, SUPPORTS_OR)                   \
    ATOMIC(ROW, SUPPORTS_XOR) ATOMIC(ROW, SUPPORTS_SWAP) ATOMIC(ROW, SUPPORTS_32BIT)               \
    ATOMIC(ROW, SUPPORTS_CSWAP) ATOMIC(ROW, SUPPORTS_GLOB) ATOMIC(ROW, FLAG_32BIT)                 \
    ATOMIC(ROW, FLAG_FLOAT)

#define COLL_OP(ROW, name) ROW(COLL_##name, OMPI_OP_##name)
#define COLL_TYPE(ROW, name) ROW(COLL_##name, OMPI_OP_BASE_TYPE_##name)
#define COLL_ROWS(ROW)                                                                             \
    ROW(COLL_MODULE_SIZE, sizeof(mca_coll_base_module_t)) ROW(COLL_ERR_REQUEST, MPI_ERR_REQUEST)   \
    ROW(COLL_REQUEST_SIZE, sizeof(ompi_coll_base_nbc_request_t))                                   \
    COLL_OP(ROW, MAX) COLL_OP(ROW, MIN) COLL_OP(ROW, SUM) COLL_OP(ROW, MAXLOC)                     \
    COLL_OP(ROW, MINLOC) COLL_TYPE(ROW, DOUBLE) COLL_TYPE(ROW, REAL8)                              \
    COLL_TYPE(ROW, DOUBLE_PRECISION) COLL_TYPE(ROW, FLOAT) COLL_TYPE(ROW, REAL4)                   \
    COLL_TYPE(ROW, REAL) COLL_TYPE(ROW, INT32_T) COLL_TYPE(ROW, INTEGER) COLL_TYPE(ROW, DOUBLE_INT)

#define MTL(ROW, field) ROW(mtl_##field, offsetof(mca_mtl_base_module_t, mtl_##field))
#define MTL_REQUEST(ROW, field) ROW(mtl_request_##field, offsetof(mca_mtl_request_t, field))
#define STATUS(ROW, field) ROW(status_##field, offsetof(ompi_status_public_t, field))
#define MTL_ROWS(ROW)                                                                              \
    ROW(MTL_SIZE, sizeof(mca_mtl_base_module_t))                                                   \
    MTL(ROW, max_contextid) MTL(ROW, max_tag) MTL(ROW, request_size) MTL(ROW, flags)               \
    MTL(ROW, add_procs) MTL(ROW, del_procs) MTL(ROW, finalize) MTL(ROW, send) MTL(ROW, isend)      \
    MTL(ROW, irecv) MTL(ROW, iprobe) MTL(ROW, imrecv) MTL(ROW, improbe) MTL(ROW, cancel)           \
    MTL(ROW, add_comm) MTL(ROW, del_comm) ROW(MTL_REQUIRE_WORLD, MCA_MTL_BASE_FLAG_REQUIRE_WORLD)  \
    ROW(MTL_REQUEST_SIZE, sizeof(mca_mtl_request_t))                                               \
    MTL_REQUEST(ROW, ompi_req) MTL_REQUEST(ROW, completion_callback)                               \
    ROW(STATUS_SIZE, sizeof(ompi_status_public_t)) STATUS(ROW, MPI_SOURCE) STATUS(ROW, MPI_TAG)    \
    STATUS(ROW, MPI_ERROR) STATUS(ROW, _cancelled) STATUS(ROW, _ucount)                            \
    ROW(request_req_status, offsetof(ompi_request_t, req_status))                                  \
    ROW(communicator_c_pml_comm, offsetof(ompi_communicator_t, c_pml_comm))                        \
    ROW(SEND_SYNCHRONOUS, MCA_PML_BASE_SEND_SYNCHRONOUS)                                           \
    ROW(SEND_BUFFERED, MCA_PML_BASE_SEND_BUFFERED) ROW(SEND_STANDARD, MCA_PML_BASE_SEND_STANDARD)  \
    ROW(ANY_SOURCE, MPI_ANY_SOURCE) ROW(ANY_TAG, MPI_ANY_TAG) ROW(ERR_TRUNCATE, MPI_ERR_TRUNCATE)  \
    ROW(ERR_BUFFER, MPI_ERR_BUFFER) ROW(ERR_NO_MEM, MPI_ERR_NO_MEM) ROW(ERR_OTHER, MPI_ERR_OTHER)  \
    ROW(ERR_ACCESS, MPI_ERR_ACCESS)

#define REQUEST(ROW, field) ROW(request_##field, offsetof(ompi_request_t, field))
#define PML(ROW, field) ROW(pml_##field, offsetof(mca_pml_base_module_t, pml_##field))
#define PML_ROWS(ROW)                                                                              \
    ROW(PML_SIZE, sizeof(mca_pml_base_module_t))                                                   \
    PML(ROW, add_procs) PML(ROW, del_procs) PML(ROW, enable) PML(ROW, progress) PML(ROW, add_comm) \
    PML(ROW, del_comm) PML(ROW, irecv_init) PML(ROW, irecv) PML(ROW, recv) PML(ROW, isend_init)    \
    PML(ROW, isend) PML(ROW, send) PML(ROW, iprobe) PML(ROW, probe) PML(ROW, start)                \
    PML(ROW, improbe) PML(ROW, mprobe) PML(ROW, imrecv) PML(ROW, mrecv) PML(ROW, dump)             \
    PML(ROW, max_contextid) PML(ROW, max_tag) PML(ROW, flags)                                      \
    ROW(PML_REQUIRE_WORLD, MCA_PML_BASE_FLAG_REQUIRE_WORLD)                                        \
    ROW(message_comm, offsetof(ompi_message_t, comm)) ROW(REQUEST_INACTIVE, OMPI_REQUEST_INACTIVE) \
    REQUEST(ROW, req_persistent) REQUEST(ROW, req_start)                                           \
    ROW(REQUEST_SIZE, sizeof(ompi_request_t)) REQUEST(ROW, req_complete) REQUEST(ROW, req_state)   \
    REQUEST(ROW, req_f_to_c_index) REQUEST(ROW, req_free) REQUEST(ROW, req_cancel)                 \
    REQUEST(ROW, req_complete_cb) REQUEST(ROW, req_mpi_object)                                     \
    ROW(REQUEST_ACTIVE, OMPI_REQUEST_ACTIVE) ROW(REQUEST_INVALID, OMPI_REQUEST_INVALID)            \
    ROW(REQUEST_IS_PENDING, (intptr_t)REQUEST_PENDING)                                             \
    ROW(REQUEST_IS_COMPLETE, (intptr_t)REQUEST_COMPLETED) ROW(UNDEFINED, MPI_UNDEFINED)            \
    ROW(waiter_count, offsetof(ompi_wait_sync_t, count))                                           \
    ROW(object_references, offsetof(opal_object_t, obj_reference_count))                           \
    /* 6.0's flags have 32 bits, of which Ferrule reads the low 16. */                            \
    ROW(datatype_flags, offsetof(opal_datatype_t, flags)                                           \
        + (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ && OMPI_MAJOR_VERSION >= 6 ? 2 : 0))             \
    ROW(datatype_size, offsetof(opal_datatype_t, size))

#define OSC(ROW, field) ROW(osc_##field, offsetof(ompi_osc_base_module_t, osc_##field))
#define OF_MPI(ROW, name) ROW(name, MPI_##name)
#define OSC_ROWS(ROW)                                                                              \
    ROW(OSC_SIZE, sizeof(ompi_osc_base_module_t))                                                  \
    OSC(ROW, win_shared_query) OSC(ROW, win_attach) OSC(ROW, win_detach) OSC(ROW, free)            \
    OSC(ROW, put) OSC(ROW, get) OSC(ROW, accumulate) OSC(ROW, compare_and_swap)                    \
    OSC(ROW, fetch_and_op) OSC(ROW, get_accumulate) OSC(ROW, rput) OSC(ROW, rget)                  \
    OSC(ROW, raccumulate) OSC(ROW, rget_accumulate) OSC(ROW, fence) OSC(ROW, start)                \
    OSC(ROW, complete) OSC(ROW, post) OSC(ROW, wait) OSC(ROW, test) OSC(ROW, lock)                 \
    OSC(ROW, unlock) OSC(ROW, lock_all) OSC(ROW, unlock_all) OSC(ROW, sync) OSC(ROW, flush)        \
    OSC(ROW, flush_all) OSC(ROW, flush_local) OSC(ROW, flush_local_all)                            \
    ROW(window_w_osc_module, offsetof(ompi_win_t, w_osc_module))                                   \
    OF_MPI(ROW, WIN_FLAVOR_CREATE) OF_MPI(ROW, WIN_FLAVOR_ALLOCATE)                                \
    OF_MPI(ROW, WIN_FLAVOR_SHARED) OF_MPI(ROW, MODE_NOCHECK) OF_MPI(ROW, MODE_NOSUCCEED)           \
    OF_MPI(ROW, LOCK_EXCLUSIVE) OF_MPI(ROW, PROC_NULL) OF_MPI(ROW, ERR_RANK) OF_MPI(ROW, ERR_OP)   \
    OF_MPI(ROW, ERR_BASE) OF_MPI(ROW, ERR_RMA_SYNC) OF_MPI(ROW, ERR_RMA_RANGE)                     \
    OF_MPI(ROW, ERR_RMA_FLAVOR) OF_MPI(ROW, ERR_RMA_ATTACH) OF_MPI(ROW, ERR_RMA_SHARED)

#define LAYOUT_ROWS(ROW)                                                                           \
    ROW(MAJOR, OMPI_MAJOR_VERSION) ROW(MINOR, OMPI_MINOR_VERSION)                                  \
    ROW(KNOWS_DEVICES, OMPI_MAJOR_VERSION >= 5 || OPAL_CUDA_SUPPORT)                               \
    ROW(RELEASE, OMPI_RELEASE_VERSION) COLL_ROWS(ROW)                                              \
    ROW(ERR_OUT_OF_RESOURCE, OPAL_ERR_OUT_OF_RESOURCE) ROW(ERR_UNREACH, OPAL_ERR_UNREACH)          \
    ROW(ERR_NOT_SUPPORTED, OPAL_ERR_NOT_SUPPORTED)                                                 \
    ROW(component_type_name, offsetof(mca_base_component_t, mca_type_name))                        \
    SERIES_ROWS(ROW) CONVERTOR_ROWS(ROW) DATATYPE_ROWS(ROW)                                        \
    BTL_ROWS(ROW) ATOMIC_ROWS(ROW) MTL_ROWS(ROW) PML_ROWS(ROW) OSC_ROWS(ROW)

#endif
